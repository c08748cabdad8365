"""What `inspect` does: find `arguments` to compile a kernel for, and write the `report`."""

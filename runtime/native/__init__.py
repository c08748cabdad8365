"""What native code is written with. Only the builder (`runtime.native.build`) imports numba."""

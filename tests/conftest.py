pytest_plugins = ["orchestrator.pytest_plugin"]

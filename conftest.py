pytest_plugins = ["verification.run.plugin"]

"""The host's native code, and the records through which Python talks to it.

It imports nothing else of `orchestrator`. Python calls it through `orchestrator.host_code`.
"""

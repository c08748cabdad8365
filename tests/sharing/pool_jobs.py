"""A job that holds a pool's device until it is ended."""

SLEEPER = """
    import os, time
    def main(dev):
        print(os.getpid())
        time.sleep(600)
"""


def start_sleeper(host, program, *options):
    client = host.start(*host.orchestrator, "run", program(SLEEPER), *options)
    return client, int(client.stdout.readline())


def is_free(host, ids):
    return host.submit("--timeout", "30", "--device", ids, "--run", "true").returncode == 0

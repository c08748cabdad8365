"""The smallest whole program, on every device of the run."""

from orchestrator.examples import vector_example


def test_vector_example(devices):
    for dev in devices:
        before = dev.statistics().tasks
        vector_example.main(dev)  # compares its result itself
        assert dev.statistics().tasks == before + 5

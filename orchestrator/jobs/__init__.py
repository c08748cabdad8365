"""Sharing devices between jobs: a fair queue, locks and supervision, with no daemon.

Each job has a supervisor process of its own. Supervisors meet only in the state folder. Nothing
here may import numpy or numba, since `task-submit` wraps every command of a CI run.
"""

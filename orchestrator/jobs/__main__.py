"""`python -m orchestrator.jobs` is `task-submit`, for a checkout that is not installed."""

import sys

from orchestrator.jobs.command import main

sys.exit(main())

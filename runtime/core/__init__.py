"""The core process: the step loop around the scheduler and the runner."""

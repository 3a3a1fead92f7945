"""The parts of ``roll --fleet``. The steps that join them are in ``commands/roll_run.py``."""

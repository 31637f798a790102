"""Tests that need the pretend GPUs, and may ruin them. `../test_*.py` give each file a process."""

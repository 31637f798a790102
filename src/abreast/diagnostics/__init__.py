"""Answers to "why is only one GPU busy?": the report and the doctor."""

"""Checks that a split call gives one device's numbers.

audit        compares a call split and whole, on the user's real rows; start here
schedule     decides which calls are audited
truncation   shortens a batch that is too large to audit whole
runs         the runs of an audit, forward and backward
whole_masks  gives a whole run the dropout masks of a split one
comparison   tells rounding from a real difference between two runs
explanation  says what a failed audit has found
probes       tries the private behaviours of torch that exactness rests on
"""

"""Checks that a split call gives one device's numbers.

audit       runs a call split and whole on the user's real rows; start here
comparison  tells rounding from a real difference between two runs
probes      tries the private behaviours of torch that exactness rests on
"""

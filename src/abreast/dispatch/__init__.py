"""Decides for each call of a parallelized module whether it is split or runs whole.

intercept   catches a module's calls; a call enters here
call_site   runs one call split or whole, and tells the user why
dispatcher  tries to split a call, and remembers for each kind of call how that went
repeats     splits a call as before, when the script repeats it for the same random numbers
parallel    the state that all call sites of one model share
moves       brings the model and its arguments to home
plain_calls tells watchers of the calls of modules that are not parallelized
rehearsal   how `verify` has calls run
"""

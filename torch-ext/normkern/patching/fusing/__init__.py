"""What a rewritten forward calls to compute the steps that it has put off.

planner  chooses a kernel or the model's own code for each step, once for each signature
fusion   one place where a rule's pattern was found, and the probe of its roundings
layouts  the samples and the results of a fusion whose rows are a transposed view
effects  whether a step can go on waiting while other code runs
"""

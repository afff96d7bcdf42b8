"""Decides once how to compute something, and from then on runs straight-line code.

step       how generated code holds an expression that it has put off
signature  what a decision may depend on, as a test of types and a key
recording  writes down the calls that carry out a decision
cache      `Plans`, which finds the recorded function for a call, or makes one
guards     turns what a probe has relied on into cheap tests
generated  turns lines of text into a function
"""

"""Lets an eager call reuse the program that was compiled for an equal one."""

"""Reads a live source in a process of its own.

A read that hangs can then be ended, a decoder that crashes or leaks takes nothing with it, and what native
libraries print (passwords included) reaches neither the terminal nor `-o -`.
"""

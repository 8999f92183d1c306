"""Grammars are compiled, and their masks computed, in processes of their own.

A user's grammar can take llguidance minutes or gigabytes, or overflow its stack, and a thread could neither be stopped
nor survive that. So each grammar in use has one process, with a limit on its time and memory.
"""

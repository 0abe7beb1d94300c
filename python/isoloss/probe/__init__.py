"""The probe of `watch` and `vary`: it observes a training run from inside, and leaves a trace file for each rank.

It runs under the user's Python, where isoloss need not be installed. boot/sitecustomize.py loads it under a private
name, so its imports are relative, and it imports nothing else but torch and the standard library.
"""

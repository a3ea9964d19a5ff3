"""Turns files that have a policy's shape into `model`, and notes each mistake on the way.

One `Compiler` has one file. It builds on `requests`, and that on `expressions`. `own_tools` fits
the result to `upstream: model`, and `linker` adds what spans files. `hidden` and `warnings` look at
the finished API.
"""

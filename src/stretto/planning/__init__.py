"""Deciding, before anything is loaded, where a model runs and how much memory it takes.

`fitting.make_plan` is the way in, and `validation.validate_plan` refuses a plan that cannot fit.
"""

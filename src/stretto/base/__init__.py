"""Errors, settings, files and facts about the machine."""

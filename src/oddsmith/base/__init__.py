"""What every part builds on: checks, declared options, text files and the machine."""

"""One module for each command. They sequence the stages, and contain none of their logic."""

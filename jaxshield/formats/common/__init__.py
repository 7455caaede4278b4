"""What both the reading and the writing of model files need."""

"""What the commands share: their parser, their requests and their exit status."""

"""What the commands share: flags, files of arrays, the reference and the terminal. It needs no compiler."""

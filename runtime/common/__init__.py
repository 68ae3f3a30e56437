"""What every other folder uses: errors, files, byte counts and child processes."""

"""What every other package uses: files, limits on input, the console and devices."""

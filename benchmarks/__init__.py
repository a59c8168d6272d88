"""Speed, memory and accuracy measurements. Run the scripts; each has --help."""

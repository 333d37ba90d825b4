"""What differs between the families of vision-language models."""

"""Episodes, and engines that sample apart from the trainer."""

"""From Triton source to PTX, cubins and the images that a package embeds."""

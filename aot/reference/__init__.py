"""What a built op should give: eager's results, and the IR's by a plain interpreter."""

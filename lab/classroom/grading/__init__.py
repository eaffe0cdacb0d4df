"""From a folder of hand-ins to a table of marks, and a page for each student."""

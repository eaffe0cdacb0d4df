"""Teaching a class: making the students' copy of a lesson, and grading what they hand in.

`code/` reads notebooks as programs, `grading/` runs and marks them, and `assigning/` takes the
secrets out of a lesson.
"""

from lab.classroom.assigning.entry import assign
from lab.classroom.grading.entry import grade

__all__ = ["assign", "grade"]

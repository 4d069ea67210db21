"""For trainers. docs/training.md is the manual."""

from oddsmith.data.teacher import TeacherBatch, teacher_batches
from oddsmith.integrations.trl import GRPORollouts

__all__ = ["GRPORollouts", "TeacherBatch", "teacher_batches"]

"""Running a model: the CPU and GPU back ends, and the stages that each frame goes through."""

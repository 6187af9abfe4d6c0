"""From noise to latents: packing, schedules and samplers. The model is always an argument."""

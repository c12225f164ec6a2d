"""Measuring a trained model: win rate, gold reward, KL, signs of degeneration and MT-Bench."""

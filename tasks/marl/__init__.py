"""Multi-agent RL: recurrent PPO with a wager, on Melting Pot and PettingZoo (MAPS)."""

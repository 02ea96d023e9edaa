temperature: 0.05  # in units of the score: MrSw, a sum over words, wants about ten times this

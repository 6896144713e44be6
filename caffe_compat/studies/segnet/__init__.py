"""The study of SegNet with extra input channels, after Huang et al."""

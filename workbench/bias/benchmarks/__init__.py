"""The standard bias benchmarks: StereoSet, CrowS-Pairs, WinoBias, Winogender and BBQ."""

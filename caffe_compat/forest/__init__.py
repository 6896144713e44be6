"""The structured random forest of Dollár and Zitnick (2015), on plain arrays. layers/forest.py makes it a layer."""

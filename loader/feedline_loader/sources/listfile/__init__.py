"""`ListFile`: reads a text table that has a row for each image.

`lines` splits the text. From the first lines, `paths` finds the delimiter and the paths, `layout`
the header, and `headings` what each column is. `samples` and `json_lines` apply the layout to every
line. `labels` and `cells` convert the text to typed values.
"""

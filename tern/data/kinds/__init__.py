"""The kinds of a source's other columns: text, numbers, dates or booleans, or lists of one of them.

`detection` gives each column the one `FieldType` that fits all its values, or the one that the user chose (`choices`).
`reading` then follows those types, and guesses nothing. docs/fields.md lists the spellings that are understood.
"""

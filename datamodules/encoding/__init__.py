"""From a table's cells to a model's inputs, and from labels to targets. A checkpoint keeps all of it as a ``Schema``.

A column goes through five steps. What each step does is decided once, on the training rows, and then applied to any
row. Here a file has a column of prices, written "$10", "$20", "$30" and "?", and a column of cities.

1. **Reading** (``zoo.datamodules.reading``) opens the file, finds its header, and decides each column's
   ``ColumnType``: whether it holds numbers, dates or categories, and how they are spelled. The prices are numbers.

2. **Cells become values** (``columns``). A *value* is one float for one cell: the number itself, a date's days since
   1970, or a category's position among those of training. A missing cell is NaN. Each kind of column is a subclass
   of ``Column``, which holds what training showed of it.

   >>> import pandas as pd
   >>> from zoo.datamodules import Encoder
   >>> table = pd.DataFrame({"price": ["$10", "$20", "$30", "?"], "city": ["Oslo", "Rome", "Oslo", "Oslo"]})
   >>> encoder = Encoder.fit(table)
   >>> values = encoder.values(pd.DataFrame({"price": ["$25", ""], "city": ["ROME", "Oslo"]}))
   >>> values.tolist()
   [[25.0, 1.0], [nan, 0.0]]

3. **Values become features** (``features``, computed by ``expansion``). A *feature* is one float32 of about unit size,
   and one column may give several. A number is standardised (``scaling``): the prices have the mean 20 and the
   standard deviation 8.16, so 25 becomes 0.61. A missing number becomes the mean, and sets a 0/1 *flag*. Each
   frequent category has a flag too. Each kind of feature is a subclass of ``Feature``.

   >>> encoder.feature_names
   ['price', 'price is missing', 'city=Oslo', 'city=Rome']
   >>> encoder.expand(values).double().round(decimals=2).tolist()
   [[0.61, 0.0, 0.0, 1.0], [0.0, 1.0, 1.0, 0.0]]

4. **Derived features** join those where the labels show that they help (``derived``): a date's weekday, hour and
   season, and *target statistics*, which replace a day or one of many categories by the mean target of its rows
   (``statistics``). A training row gets its statistic from other rows only (out of fold). This step needs the
   labels, so a DataModule does it (``zoo.datamodules.training_rows``), and ``Encoder.fit`` alone does not.
   Free text joins here too. A cell's value is then a score of its n-grams (``text``).

5. **The model's input layer** (``zoo.models.inputs``) takes the features from there. It adds a piecewise-linear
   encoding of each number, so that even a linear gate can bend along it, and gives each input a scale. That layer is
   part of the model's weights, and not of the schema.

A date after training gets the features of the last one. ``future`` then moves the model's answer by a forecast.

Labels take a shorter way, through ``target``: a class becomes its index, and a number is standardised.
"""

# The three examples together, on generated shapes. Start in the folder that holds examples/.
base: demo
model:
  type: examples.anchor_free:ANCHOR_FREE
  options: {convolutions: 2}
data:
  transforms: ["examples.mosaic:Mosaic"]
train:
  loggers: ["examples.csv_logger:CsvLogger"]

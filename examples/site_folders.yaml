# Your own model on a tree of site/class/image, with one client a site. From the checkout:
#   fl-lightning train --config examples/site_folders.yaml data.root=FOLDER model.init_args.classes=N
data: {name: folder, partition: natural, image_size: 32}
model:
  class_path: examples/site_model.py:SiteModel
  init_args: {classes: 2}
federation: {rounds: 10}
callbacks:
  secure_aggregation: {}

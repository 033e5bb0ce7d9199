# One site's own settings. Paths start at this file's folder.
name: {{ recipe.sites[0] | tojson }}  # one of: {{ recipe.sites | map("tojson") | join(", ") }}
recipes: [recipe]
{% if config.data.class_path %}
data: {init_args: {{ config.data.init_args | tojson }}}  # for your data module, so that it reads this site's data
{% else %}
data: {name: {{ config.data.name if config.data.name in ("npz", "folder") else "table" }}, root: PATH/TO/YOUR/DATA}
{% endif %}
# `data`, `model` and `fabric` take any config key that is this site's own, such as data.columns or fabric.accelerator.
{% if budget %}
# What all runs on this data may ever spend together. One run of this recipe takes about this much.
budget: {epsilon: {{ budget.epsilon }}, delta: {{ "%.15f" | format(budget.delta) | trim("0") | replace(".", "0.") }}, unit: {{ budget.unit }}, against: {{ budget.against }}}
{% else %}
# This recipe plans no guarantee that a site can count by itself. Without a limit, the site answers it all the same.
budget: null
{% endif %}
# The budget is kept under the site's name. Give another data set a name of its own, and never rename one.
data_set: null
state: ~/.local/state/fl-lightning
share_scores: false  # true sends the final model's scores on this site's test set, without noise

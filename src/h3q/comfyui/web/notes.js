// Shows each h3q node's text in a read-only box, where a file's names and metadata stay text.
import { app } from "../../scripts/app.js";

const PLACEHOLDERS = {
  H3Q: "Run the workflow to see what h3q does.",
  H3QValidate: "Run the workflow to see the findings.",
};

app.registerExtension({
  name: "h3q.notes",
  nodeCreated(node) {
    const placeholder = PLACEHOLDERS[node.comfyClass];
    if (!placeholder) return;

    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input";
    box.placeholder = placeholder;
    box.readOnly = true;
    const widget = node.addDOMWidget("notes", "h3q_notes", box, { serialize: false, getMinHeight: () => 140 });
    widget.serialize = false;

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      box.value = (output?.text ?? []).join("\n");
    };
  },
});

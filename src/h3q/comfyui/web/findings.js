// Shows the validate node's findings in a read-only box, where a file's names and metadata stay text.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "h3q.findings",
  nodeCreated(node) {
    if (node.comfyClass !== "H3QValidate") return;
    const box = Object.assign(document.createElement("textarea"), {
      className: "comfy-multiline-input",
      placeholder: "Run the workflow to see the findings.",
      readOnly: true,
    });
    node.addDOMWidget("findings", "h3q_findings", box, { serialize: false, getMinHeight: () => 140 }).serialize = false;
    const executed = node.onExecuted;
    node.onExecuted = function (output) {
      executed?.call(this, output);
      box.value = output.text.join("\n");
    };
  },
});

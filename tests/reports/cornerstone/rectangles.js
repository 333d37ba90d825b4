// Prints, as JSON, the rectangles that Cornerstone3D's adapter finds in the Structured Report named on the command line.
import { readFileSync } from "node:fs";
import { adaptersSR } from "@cornerstonejs/adapters";
import { metaData } from "@cornerstonejs/core";
import { data } from "dcmjs";

// With this plane, world coordinates are pixel coordinates counted from the centre of the first pixel.
const plane = {
  imagePositionPatient: [0, 0, 0],
  rowCosines: [1, 0, 0],
  columnCosines: [0, 1, 0],
  rowPixelSpacing: 1,
  columnPixelSpacing: 1,
};
metaData.addProvider((type) => (type === "imagePlaneModule" ? plane : undefined));

const bytes = new Uint8Array(readFileSync(process.argv[2]));
const report = data.DicomMetaDictionary.naturalizeDataset(data.DicomMessage.readFile(bytes.buffer).dict);
const imageIds = new Proxy({}, { get: (_, instanceAndFrame) => instanceAndFrame });
const tools = adaptersSR.Cornerstone3D.MeasurementReport.generateToolState(report, imageIds, metaData);

const rectangles = (tools.RectangleROI ?? []).map(({ annotation, description }) => ({
  image: annotation.metadata.referencedImageId,
  label: annotation.data.label,
  finding: description,
  corners: annotation.data.handles.points.map(([x, y]) => [x + 0.5, y + 0.5]),
}));
console.log(JSON.stringify(rectangles));
